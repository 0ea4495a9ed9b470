"""Element types and number formats: how values are rounded, scaled and packed."""
