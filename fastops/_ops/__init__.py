"""The operators. Each family has its schemas, checks, derivatives and public functions here."""
