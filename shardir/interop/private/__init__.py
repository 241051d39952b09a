"""Every private torch API that shardir uses. These bound the range of torch versions."""
