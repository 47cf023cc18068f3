package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "interop/gen/amends/v1"
)

const (
	price = 10
	wait  = 10 * time.Second
)

// buy runs one transaction to its end, and prints it. The account has the transaction's id.
func buy(ctx context.Context, address, mode, id, count string) error {
	plan, err := purchase(mode, id, count)
	if err != nil {
		return err
	}
	connection, err := dial(address)
	if err != nil {
		return err
	}
	defer connection.Close()

	ctx, span := tracer.Start(ctx, "buy")
	defer span.End()
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	transaction, err := finish(ctx, pb.NewCoordinatorServiceClient(connection), &pb.StartRequest{
		Id:          id,
		Plan:        plan,
		Wait:        durationpb.New(wait),
		Traceparent: carrier["traceparent"],
		Tracestate:  carrier["tracestate"],
	})
	if err == nil {
		fmt.Println(protojson.Format(transaction))
	}
	return err
}

func purchase(modeName, id, count string) (*pb.Plan, error) {
	mode, known := map[string]pb.Mode{"saga": pb.Mode_MODE_SAGA, "tcc": pb.Mode_MODE_TCC}[modeName]
	items, err := strconv.Atoi(count)
	if err != nil || !known {
		return nil, fmt.Errorf("expected saga or tcc and a number, not %q and %q", modeName, count)
	}
	pay, err := jsonPayload(payment{Account: id, Amount: price * items})
	if err != nil {
		return nil, err
	}
	take, err := jsonPayload(map[string]any{"order": id, "items": items})
	return &pb.Plan{Name: "buy", Mode: mode, Steps: []*pb.Step{
		{Participant: "wallet", Action: "debit", Payload: pay},
		{Participant: "stock", Action: "take", Payload: take, Uses: map[string]string{"receipt": "wallet.debit"}},
	}}, err
}

// finish repeats Start, which attaches to the first run, until the state is final.
func finish(ctx context.Context, client pb.CoordinatorServiceClient, request *pb.StartRequest) (*pb.Transaction, error) {
	var last error
	for backoff := 100 * time.Millisecond; backoff < wait; backoff *= 2 {
		call, cancel := context.WithTimeout(ctx, wait+5*time.Second)
		response, err := client.Start(call, request)
		cancel()
		switch status.Code(err) {
		case codes.OK:
			state := response.Transaction.State
			if state == pb.State_STATE_COMMITTED || state == pb.State_STATE_ABORTED {
				return response.Transaction, nil
			}
			last = fmt.Errorf("the transaction is still in %s", state)
		case codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded:
			last = err
		default:
			return nil, err
		}
		time.Sleep(backoff)
	}
	return nil, last
}

func dial(address string) (*grpc.ClientConn, error) {
	return grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
}
