"""The doctor, the report and checks of the environment."""
