"""The operators, one module for each family. Importing a family registers it."""
