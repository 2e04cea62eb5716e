"""Device diagnostics: `fvedge doctor`, `fvedge setup-gpu` and `fvedge inspect`.

Import the modules individually. `doctor` and `cpu_affinity` must be importable without the numerical libraries.
"""
