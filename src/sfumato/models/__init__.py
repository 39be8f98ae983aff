"""Network definitions: `nn.Module` classes and their configurations."""
