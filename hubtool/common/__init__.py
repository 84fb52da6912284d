"""What every layer needs: errors, progress, files and child processes."""
