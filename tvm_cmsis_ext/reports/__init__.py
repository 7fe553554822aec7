"""What the commands tell the user: one summary, shown as text, JSON or a web page."""
