from tests.support.command import no_keys_from_the_shell, partita, write  # noqa: F401
