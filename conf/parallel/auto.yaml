share_device: false
