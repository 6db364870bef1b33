"""Running workflows over labelled cases."""
