//! The same program without mimalloc, which replaces `malloc` wherever it is linked in.

fn main() -> anyhow::Result<std::process::ExitCode> {
    bench::main()
}
