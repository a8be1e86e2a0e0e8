"""Optional bridges to other ecosystems. Each loads its library only when imported."""
