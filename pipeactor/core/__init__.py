"""The vocabulary that every other package uses: layers, trees, topologies and failures."""
