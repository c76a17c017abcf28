"""What every rule builds on: reading and editing graphs, and reporting decisions."""
