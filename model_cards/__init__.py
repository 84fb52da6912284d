"""Card templates, and the prose of hubtool's built-in recipes."""

from pathlib import Path

FOLDER = Path(__file__).parent
