"""How users open and run a release, one module for each library."""
