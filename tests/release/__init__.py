"""What the last release's docs promise. A change here needs an upgrade step in CHANGELOG.md."""
