"""The command-line interface. Commands only parse arguments, call the library and print results."""
