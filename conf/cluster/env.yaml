# A scheduler has started this command once on every node, and its variables say which node this is.
kind: env
