"""torchrun for one machine, with its rendezvous on loopback: `python -m harness.torchrun --nproc_per_node=2 ...`."""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # torchrun shares a store that is already at its port. Its own would listen on every interface.
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main(["--master_addr=127.0.0.1", f"--master_port={port}", *sys.argv[1:]])
