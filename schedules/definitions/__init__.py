"""What each operator means, in TE."""
