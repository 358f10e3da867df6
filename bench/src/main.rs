/// librdkafka allocates each record on one thread and frees it on another, which glibc's allocator
/// does under a lock. The `override` feature replaces it for C code too.
#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<std::process::ExitCode> {
    bench::main()
}
