"""The devices that a plan is for, and how fast they are."""
