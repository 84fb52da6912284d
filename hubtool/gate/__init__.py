"""What every family's verification shares: stock loading, comparing outputs, and checking 16-bit rounding."""
