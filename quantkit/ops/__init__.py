"""What is known of each op and each target."""
