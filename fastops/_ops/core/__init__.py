"""What the families share: registration, argument checks, layouts and DTensor support."""
