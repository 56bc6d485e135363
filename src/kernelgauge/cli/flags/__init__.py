"""The commands and their flags. Nothing here imports more than argparse, so --help is quick."""
