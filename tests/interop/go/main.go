// An Amends participant and caller that rest on the .proto files and the protocol page alone.
// They listen and connect without TLS or a token, so keep them on loopback.
//
//	interop serve ADDRESS DATABASE           the participant "wallet"
//	interop balance ADDRESS ACCOUNT          prints an account's available and held money
//	interop buy COORDINATOR saga|tcc ID N    pays for N items and takes them from "stock"
package main

import (
	"context"
	"errors"
	"log"
	"os"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

var tracer = otel.Tracer("interop")

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string) error {
	if os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") != "" {
		exporter, err := otlptracegrpc.New(ctx)
		if err != nil {
			return err
		}
		provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter))
		defer provider.Shutdown(ctx)
		otel.SetTracerProvider(provider)
	}
	switch {
	case len(args) == 3 && args[0] == "serve":
		return serve(args[1], args[2])
	case len(args) == 3 && args[0] == "balance":
		return printBalance(ctx, args[1], args[2])
	case len(args) == 5 && args[0] == "buy":
		return buy(ctx, args[1], args[2], args[3], args[4])
	}
	return errors.New("usage: serve ADDRESS DATABASE | balance ADDRESS ACCOUNT | buy COORDINATOR saga|tcc ID N")
}
