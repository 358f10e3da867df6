mod codec;
mod scheduling;
