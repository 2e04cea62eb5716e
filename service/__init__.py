"""The access-control service behind `fvedge serve`: configuration, door controller, outputs and web console.

Import the modules directly, so that each loads only its own dependencies.
"""
