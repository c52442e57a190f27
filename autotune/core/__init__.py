"""What every other package uses: shapes, devices, toolchains and text files."""
