"""From images as callers send them to spans of a prompt."""
