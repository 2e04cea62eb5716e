"""General helpers. Import the modules directly, so that each loads only its own dependencies."""
