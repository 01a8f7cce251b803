"""What this machine has. No other package looks at the machine."""
