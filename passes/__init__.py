"""One pass a module; `pipeline` lists them in order."""
