"""Start-up, coordination between ranks, deadlines and atomic files."""
