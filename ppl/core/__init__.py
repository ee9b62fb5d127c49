"""Options, protocols, windows, intervals and the signature. Nothing here touches a model or a file."""
