"""The kernel DSL's front end."""
