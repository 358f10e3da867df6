fn main() -> std::process::ExitCode {
    consumer_limited::main()
}
