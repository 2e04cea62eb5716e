"""Helpers for the tests of the service's outputs."""

from fvedge.service.outputs import OutputError


def get_output_error(output):
    """Return the error message of the output's check, or an empty string."""
    try:
        output.check()
    except OutputError as error:
        return str(error)
    return ""
