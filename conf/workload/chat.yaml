clients: 32
