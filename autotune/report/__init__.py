"""What the commands show: tables for the terminal, CSV, JSON, the progress bar and the HTML page."""
