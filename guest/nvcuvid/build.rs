fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnvcuvid.so.1,-Bsymbolic");
}
