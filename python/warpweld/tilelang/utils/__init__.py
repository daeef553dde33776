"""Other places where TileLang's programs look for things."""
