"""learn: tallies and commands in; epochs and the policy table out."""
