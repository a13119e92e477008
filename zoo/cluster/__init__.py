"""Running as several processes."""
