fn main() -> std::process::ExitCode {
    consumer_offsets::main()
}
