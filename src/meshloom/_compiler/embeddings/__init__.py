"""Make an embedding table cost what a batch touches, on one device too. These passes run before anything is placed."""
