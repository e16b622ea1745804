"""What to do about a write into a tensor that backward still needs, by who wrote it."""

WRITE_FIXES = {
    "user": "Use the out-of-place form of the operation, write into a `.clone()`, or move the"
    " write after backward.",
    "optimizer": "Call `backward()` before this `step()`, repeat the forward after it, or"
    " `detach()` what is carried from one step to the next.",
    "ddp_buffer_sync": "Use `buffer.clone()` in the forward, or pass `broadcast_buffers=False`.",
}
