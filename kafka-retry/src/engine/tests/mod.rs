mod codec;
mod inherited;
mod scheduling;
