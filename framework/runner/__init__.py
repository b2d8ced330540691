"""One rank's device state, graphs and sampling."""
