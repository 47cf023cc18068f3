"""What a coordinator tells the outside about itself: metrics, alerts and log lines."""
