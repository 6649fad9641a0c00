"""From counts to normalised values and components."""
