"""The starter dataset. Each folder holds one operator's reference and solutions, as source."""
