fn main() -> std::process::ExitCode {
    consumer_infinite::main()
}
